package controller

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// briefWait is how long wakes wait for the records, the operators' kinds and the network plugins' policies to be listed. The Services'
// annotations can stand in for the records, and until the policies are known all pods count as guarded.
const briefWait = 5 * time.Second

// watch starts the informers, and waits for those that a wake depends on. Only a sleep needs the records, the
// operators' kinds, the nodes' reports and the front ends, so the reports count only once all have been listed.
func (c *Controller) watch(ctx context.Context) error {
	config := c.readConfig(ctx)
	c.settings.Catalog = config.Catalog
	forWake, records, forSleep := &cluster.Informers{API: c.api}, &cluster.Informers{API: c.api}, &cluster.Informers{API: c.api}
	follow := func(informers *cluster.Informers, source cluster.Source) cache.Indexer {
		return informers.Follow(ctx, source, metav1.NamespaceAll, cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc}, c.objectChanged)
	}
	followAttachments := func(informers *cluster.Informers, source cluster.Source) {
		index := informers.Follow(ctx, source, metav1.NamespaceAll, cache.Indexers{serviceIndex: servicesOf}, c.objectChanged)
		c.cache.attachments = append(c.cache.attachments, index)
	}
	// The others' handler reads this cache.
	c.cache.namespaces = forWake.Follow(ctx, cluster.Namespaces(config.Defaults), metav1.NamespaceAll, nil, func(object metav1.Object, how cluster.Change) {
		c.namespaceChanged(ctx, object.(*group.Settings), how)
	})
	followAttachments(forWake, cluster.Slices)
	c.cache.indexed = map[schema.GroupKind]cache.Indexer{group.ServiceKind: follow(forWake, cluster.Services), record.Kind.GroupKind(): follow(records, cluster.Records)}
	for i, kind := range slices.Concat(workload.BuiltIn, c.settings.Defined) {
		informers := forWake
		// Neither an operator's broken conversion webhook nor an older role may keep everything from waking.
		if i >= len(workload.BuiltIn) || kind.GroupKind == workload.HPA {
			informers = records
		}
		c.cache.indexed[kind.GroupKind] = follow(informers, cluster.Workloads(kind))
	}
	c.cache.policies = follow(forWake, cluster.Policies)
	forWake.Follow(ctx, cluster.Calls, metav1.NamespaceAll, nil, c.eventChanged)

	forSleep.Follow(ctx, cluster.Nodes(c.settings.NodesWithoutAgent), metav1.NamespaceAll, nil, c.nodes.nodeChanged)
	forSleep.Follow(ctx, cluster.Leases, report.Namespace, nil, c.nodes.leaseChanged)
	for _, source := range cluster.FrontEnds {
		followAttachments(forSleep, source)
	}
	c.cache.ingressClasses = follow(forSleep, cluster.IngressClasses)
	if err := errors.Join(forWake.Err, records.Err, forSleep.Err); err != nil {
		return err
	}
	c.running.Go(func() {
		if records.Wait(ctx, "") && forSleep.Wait(ctx, "the caches that a sleep needs") {
			c.nodes.sum(ctx)
		}
	})
	policiesListed := c.watchOtherPolicies(ctx)
	forWake.Wait(ctx, "caches")
	briefly, cancel := context.WithTimeout(ctx, briefWait)
	defer cancel()
	records.Wait(briefly, "the SleepGroups and the operators' kinds")
	select {
	case <-policiesListed:
	case <-briefly.Done():
	}
	return nil
}

// readConfig tries until it has an answer, or until ctx ends.
func (c *Controller) readConfig(ctx context.Context) cluster.Config {
	for again := true; again; again = pause.For(ctx, time.Second) {
		config, err := c.api.ReadConfig(ctx)
		if err != nil {
			klog.ErrorS(err, "Could not read the controller's ConfigMap")
			continue
		}
		if config.Forbidden {
			klog.ErrorS(nil, "The role does not allow reading the ConfigMap, so the chart's namespaceDefaults and controller.kinds are ignored", "configMap", cluster.ConfigMap)
		}
		if config.CatalogErr != nil {
			klog.ErrorS(config.CatalogErr, "A kind whose definition is wrong does not sleep; correct the chart's controller.kinds")
		}
		if config.DefaultsErr != nil {
			klog.ErrorS(config.DefaultsErr, "No namespace gets defaults from the chart; correct its namespaceDefaults")
		}
		return config
	}
	return cluster.Config{}
}

func (c *Controller) namespaceChanged(ctx context.Context, n *group.Settings, how cluster.Change) {
	if how == cluster.Listed && n.Defaults.Together() {
		c.watchPodsOfUnit(ctx, n.Name)
	}
	c.queue.noteChange(key{n.Name, group.UnitRef}, n.Any() || how == cluster.Deleted)
}

func (c *Controller) objectChanged(object metav1.Object, how cluster.Change) {
	namespace := object.GetNamespace()
	cached, _, _ := c.cache.namespaces.GetByKey(namespace) // it cannot fail
	settings, _ := cached.(*group.Settings)
	hasDefaults := settings.Any()
	switch o := object.(type) {
	case *corev1.Service:
		c.queue.noteChange(key{namespace, group.ServiceRef(o.Name)}, hasDefaults || annotation.Any(o.Annotations))
	case *group.Slice:
		c.queue.noteChange(key{namespace, group.ServiceRef(o.Service)}, o.Own != nil)
	case *workload.Workload:
		c.queue.noteChange(key{namespace, o.Ref()}, hasDefaults || len(o.Unread) > 0 || group.MayNeedRecord(o) || o.Leftovers != workload.Leftovers{} || o.Scaler != nil && o.Scaler.KeepsAPod)
	case *record.SleepGroup:
		c.queue.noteChange(key{namespace, group.RecordRef(o.Name)}, true)
	default:
		if how != cluster.Listed { // every Service is decided once the first lists are in
			c.queue.scheduleAll(namespace, false)
		}
	}
}

// eventChanged goes by the namespace that the Event is in, never by one that it names.
func (c *Controller) eventChanged(object metav1.Object, how cluster.Change) {
	e := object.(*corev1.Event)
	if how == cluster.Deleted || e.InvolvedObject.Namespace != e.Namespace {
		return
	}
	client, _ := apiaddr.ParseIP(e.Annotations[report.ClientAnnotation]) // OpenShift's proxy names none
	connection := record.Connection{
		Client: client.WithZone(""), // a zone is free text
		Pod:    record.Line(fmt.Sprintf("%.317s", e.Annotations[report.PodAnnotation])),
		Port:   record.Line(fmt.Sprintf("%.10s", e.Annotations[report.PortAnnotation])),
	}
	c.queue.addCall(e.Namespace, lifecycle.Call{Service: e.InvolvedObject.Name, Connection: connection, Listed: how == cluster.Listed, At: e.LastTimestamp.Time})
}
