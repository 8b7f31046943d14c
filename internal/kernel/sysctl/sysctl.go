// Package sysctl reads and writes the kernel's numeric settings. Names use slashes.
package sysctl

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

const root = "/proc/sys/"

// RouteLocalnet lets packets from and to loopback addresses be routed.
const RouteLocalnet = "net/ipv4/conf/all/route_localnet"

// Get returns a setting.
func Get(name string) (int, error) {
	text, err := os.ReadFile(root + name)
	if err != nil {
		return 0, fmt.Errorf("reading sysctl: %w", err)
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

// Set changes a setting. One that is already right is not written, as it may be read-only.
func Set(name string, value int) error {
	if now, err := Get(name); err != nil || now == value {
		return err
	}
	if err := os.WriteFile(root+name, []byte(strconv.Itoa(value)), 0); err != nil {
		return fmt.Errorf("setting sysctl to %d: %w", value, err)
	}
	return nil
}
