package workload

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func TestWhyPodsDoNotCome(t *testing.T) {
	const (
		crashed = "pod p is in CrashLoopBackOff: container c ended with code 137 (OOMKilled)"
		killed  = "{terminated: {exitCode: 137, reason: OOMKilled}}"
		running = "{running: {startedAt: 2026-01-01T00:00:00Z}}"
	)
	for _, c := range []struct {
		status, want string
		inInit       bool
	}{
		{`{conditions: [{type: PodScheduled, status: "False", message: no room}]}`, "pod p cannot be scheduled: no room", false},
		{`{containerStatuses: [{image: i, state: {waiting: {reason: ImagePullBackOff}}}]}`, "pod p cannot pull the image i (ImagePullBackOff)", false},
		{`{containerStatuses: [{name: c, restartCount: 2, state: {waiting: {reason: CrashLoopBackOff}}, lastState: ` + killed + `}]}`, crashed, false},
		{`{containerStatuses: [{name: c, restartCount: 2, state: ` + running + `, lastState: ` + killed + `}]}`, crashed, false},
		{`{phase: Pending, initContainerStatuses: [{name: c, restartCount: 1, state: ` + running + `, lastState: ` + killed + `}]}`, crashed, false},
		{`{containerStatuses: [{name: c, state: {waiting: {reason: CreateContainerConfigError, message: no secret}}}]}`,
			"pod p cannot start container c (CreateContainerConfigError): no secret", false},
		{`{phase: Pending, initContainerStatuses: [{name: sidecar, state: ` + running + `}, {name: migrate, state: ` + running + `}]}`,
			"pod p is still in its init container migrate", true},
		{`{phase: Running, initContainerStatuses: [{name: sidecar, state: ` + running + `}]}`, "pod p runs, and is not ready", false},
		{`{phase: Failed}`, "pod slow has not started", false},
	} {
		pods := make([]corev1.Pod, 2)
		pods[0].Name = "p"
		pods[1].Name = "slow"
		if err := yaml.UnmarshalStrict([]byte(c.status), &pods[0].Status); err != nil {
			t.Fatal(err)
		}
		if got := OfPods(pods); got.Trouble != c.want || got.InitSince.Equal(start) != c.inInit {
			t.Errorf("%s:\ngot  %+v\nwant %s", c.status, got, c.want)
		}
	}
}
