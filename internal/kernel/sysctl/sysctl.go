// Package sysctl reads and writes the kernel's numeric settings, whose names use slashes. It adds one thing to
// Kubernetes' library: a setting that is already right is not written, since a container's /proc/sys is read-only.
package sysctl

import (
	"fmt"

	"k8s.io/component-helpers/node/util/sysctl"
)

// RouteLocalnet lets packets from and to loopback addresses be routed.
const RouteLocalnet = "net/ipv4/conf/all/route_localnet"

// Get returns a setting.
func Get(name string) (int, error) { return sysctl.New().GetSysctl(name) }

// Set changes a setting, unless it is already right.
func Set(name string, value int) error {
	now, err := Get(name)
	if err == nil && now != value {
		err = sysctl.New().SetSysctl(name, value)
	}
	if err != nil {
		return fmt.Errorf("setting sysctl to %d: %w", value, err)
	}
	return nil
}
