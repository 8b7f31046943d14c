package nodes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

const (
	provisioner  = "lab.example.test/folders"
	storageClass = `
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: standard
  annotations: {storageclass.kubernetes.io/is-default-class: "true"}
provisioner: ` + provisioner + `
reclaimPolicy: Retain
volumeBindingMode: WaitForFirstConsumer`
)

// ProvideStorage adds a default StorageClass. Each volume is a folder on its first pod's node, and lasts as long as the cluster.
func (c *Cluster) ProvideStorage(t lab.T) {
	c.Kubectl(t, storageClass, "apply", "-f", "-")
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	t.Cleanup(stop)
	running.Go(func() {
		// Whatever fails is tried again, and kubectl describe shows a claim that stays pending.
		for pause.For(ctx, time.Second) {
			if claims, err := c.CoreV1().PersistentVolumeClaims(metav1.NamespaceAll).List(ctx, metav1.ListOptions{}); err == nil {
				for _, claim := range claims.Items {
					_ = c.provision(ctx, &claim)
				}
			}
		}
	})
}

func (c *Cluster) provision(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	at := slices.IndexFunc(c.Nodes, func(n *Node) bool { return n.Name == claim.Annotations["volume.kubernetes.io/selected-node"] })
	if at < 0 || claim.Spec.VolumeName != "" || claim.Annotations["volume.kubernetes.io/storage-provisioner"] != provisioner {
		return nil
	}
	node, name := c.Nodes[at], "pvc-"+string(claim.UID)
	path := "/var/lib/" + name
	// kubelet gives a hostPath to no fsGroup, so a database that is not root needs the folder to be open.
	fromHere := fmt.Sprintf("/proc/%d/root%s", node.init.PID(), path)
	if err := errors.Join(os.MkdirAll(fromHere, 0o777), os.Chmod(fromHere, 0o777)); err != nil {
		return err
	}
	onItsNode := corev1.NodeSelectorRequirement{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{node.Name}}
	_, err := c.CoreV1().PersistentVolumes().Create(ctx, &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: claim.Spec.Resources.Requests, AccessModes: claim.Spec.AccessModes, StorageClassName: *claim.Spec.StorageClassName,
			ClaimRef:               &corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID},
			PersistentVolumeSource: corev1.PersistentVolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: path}},
			NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{
				NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{onItsNode}}},
			}},
		},
	}, lab.Create)
	return err
}
