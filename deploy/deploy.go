// Package deploy has the manifests against which wakeproxy check holds a cluster's own.
package deploy

import _ "embed"

var (
	// ControllerRBAC has the controller's account and roles.
	//
	//go:embed controller/rbac.yaml
	ControllerRBAC string
	// Definition is that of the SleepGroup.
	//
	//go:embed controller/crd.yaml
	Definition string
)
