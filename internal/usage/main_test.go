package usage

import (
	"testing"

	"github.com/wakeproxy/wakeproxy/internal/isolate"
)

func TestMain(m *testing.M) { isolate.Main(m) }
