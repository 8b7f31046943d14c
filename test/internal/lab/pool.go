package lab

import (
	"context"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// idle has the control planes that no test is using. They end with the lab.
var idle struct {
	sync.Mutex
	clusters []*Cluster
}

// BorrowCluster returns a control plane that earlier tests may have used, as each start costs seconds of CPU.
// It is for a test that writes only Nodes, Events, and Services and slices in the namespace default.
func BorrowCluster(t T) *Cluster {
	t.Helper()
	c := takeIdle()
	if c == nil {
		c = NewCluster(outliving{t})
	}
	t.Cleanup(func() {
		if !t.Failed() {
			c.reset(t)
			idle.Lock()
			defer idle.Unlock()
			idle.clusters = append(idle.clusters, c)
		}
	})
	return c
}

func takeIdle() (c *Cluster) {
	idle.Lock()
	defer idle.Unlock()
	if len(idle.clusters) > 0 {
		c, idle.clusters = idle.clusters[0], idle.clusters[1:]
	}
	return c
}

// outliving is a test whose processes and files stay when it has ended.
type outliving struct{ T }

func (outliving) Cleanup(func())  {}
func (outliving) TempDir() string { return new(Script).TempDir() }

// reset makes the cluster as NewCluster leaves it.
func (c *Cluster) reset(t T) {
	ctx, all := context.Background(), metav1.ListOptions{}
	Must(t, c.CoreV1().RESTClient().Delete().Namespace("default").Resource("services").Param("fieldSelector", "metadata.name!=kubernetes").Do(ctx).Error())
	Must(t, c.DiscoveryV1().EndpointSlices("default").DeleteCollection(ctx, Delete, all))
	Must(t, c.CoreV1().Events("default").DeleteCollection(ctx, Delete, all))
	Must(t, c.CoreV1().Nodes().DeleteCollection(ctx, Delete, all))
	c.putNodes(t)
}
