package nodes

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// AwaitRollout waits for a workload such as deployment/web.
func (c *Cluster) AwaitRollout(t lab.T, namespace, workload string) {
	t.Helper()
	c.Kubectl(t, "", "rollout", "status", "-n", namespace, workload)
}

// AwaitPods waits until a selector matches a number of pods, all of them ready, and returns them.
func (c *Cluster) AwaitPods(t lab.T, namespace, selector string, count int) (pods []corev1.Pod) {
	t.Helper()
	lab.Within(t, Patience, func() error {
		list, err := c.CoreV1().Pods(namespace).List(context.Background(), metav1.ListOptions{LabelSelector: selector})
		if err != nil {
			return err
		}
		pods = list.Items
		for _, pod := range pods {
			if pod.DeletionTimestamp != nil || !slices.ContainsFunc(pod.Status.Conditions, isReady) {
				return fmt.Errorf("pod %s is not ready", pod.Name)
			}
		}
		return lab.Equal("the number of pods with "+selector, len(pods), count)
	})
	return pods
}

func isReady(c corev1.PodCondition) bool {
	return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
}
