package main

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
)

// A notifier tells of problems in the log and, where there is a cluster, in Events.
type notifier struct {
	recorder record.EventRecorder
	nodeName string
}

// newNotifier takes a nil client for no cluster.
func newNotifier(ctx context.Context, client kubernetes.Interface, nodeName string) *notifier {
	broadcaster := record.NewBroadcaster(record.WithContext(ctx))
	if client != nil {
		broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: client.CoreV1().Events("")})
	}
	return &notifier{broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "wakeproxy", Host: nodeName}), nodeName}
}

func (n *notifier) service(p *plan.Plan, problem plan.Problem) {
	logProblem(p, problem)
	about := &corev1.ObjectReference{APIVersion: "v1", Kind: "Service", Namespace: p.Namespace, Name: p.Name.Name, UID: p.UID}
	n.recorder.Event(about, corev1.EventTypeWarning, problem.Reason, problem.Message)
}

func (n *notifier) node(reason string, err error) {
	klog.ErrorS(err, "Problem on this node", "reason", reason)
	// kubectl describe looks for a Node's Events by its name in place of the UID.
	n.recorder.Event(&corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: n.nodeName, UID: types.UID(n.nodeName)}, corev1.EventTypeWarning, reason, err.Error())
}

func logProblem(p *plan.Plan, problem plan.Problem) {
	klog.InfoS("Warning about a Service", "service", p.Name, "reason", problem.Reason, "message", problem.Message)
}

// onProblems returns a function that passes on each problem of a commit that is new.
func onProblems(tell func(*plan.Plan, plan.Problem)) func(plan.Commit) {
	return func(commit plan.Commit) {
		for _, c := range commit.Changes {
			if c.New == nil {
				continue
			}
			for _, problem := range c.New.Problems {
				if c.Old == nil || !slices.Contains(c.Old.Problems, problem) {
					tell(c.New, problem)
				}
			}
		}
	}
}
