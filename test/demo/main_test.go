package main

import (
	"testing"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

func TestDemo(t *testing.T) { demo(t) }
