// Package process has what the agent, the controller and the commands each need as a program: its version,
// its log, its way to the API server and its page of metrics.
package process

import (
	"fmt"

	"k8s.io/component-base/featuregate"
	logsapi "k8s.io/component-base/logs/api/v1"
)

// StartLogging applies the logging flags.
func StartLogging(c *logsapi.LoggingConfiguration) error {
	// wakeproxy has no feature gates, so every logging option is open to it.
	gates := featuregate.NewFeatureGate()
	if err := logsapi.AddFeatureGates(gates); err != nil {
		return err
	}
	if err := gates.SetFromMap(map[string]bool{string(logsapi.LoggingAlphaOptions): true}); err != nil {
		return err
	}
	if err := logsapi.ValidateAndApply(c, gates); err != nil {
		return fmt.Errorf("logging: %w", err)
	}
	return nil
}
