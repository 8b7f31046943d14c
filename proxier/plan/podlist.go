package plan

import "github.com/wakeproxy/wakeproxy/rules"

// podList returns the name under which the controller lists the pods that sleep with a Service.
func (e *entry) podList() rules.Name {
	return rules.Name{Namespace: e.name.Namespace, Name: e.service.policy.PodList}
}

// watchHeadless has this node see the use of a group's pods that a headless Service leads to. The
// controller lists those as serving.
func (d *draft) watchHeadless() {
	list := d.ignored.entries[d.entry.podList()]
	if list == nil {
		return
	}
	for _, s := range list.slices {
		for _, pod := range s.endpoints {
			if !pod.serving || pod.node != d.self {
				continue
			}
			d.out.Sleep.Watch.Here = append(d.out.Sleep.Watch.Here, pod.ip)
			d.out.Sleep.Watch.Hosted = true
			for _, p := range s.ports {
				d.out.Sleep.Watch.Headless = append(d.out.Sleep.Watch.Headless, rules.Address{IP: pod.ip, Protocol: p.protocol, Port: p.port})
			}
		}
	}
}
