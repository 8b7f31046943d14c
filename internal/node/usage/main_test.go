package usage

import (
	"testing"

	"github.com/wakeproxy/wakeproxy/test/isolate"
)

func TestMain(m *testing.M) { isolate.Main(m) }
