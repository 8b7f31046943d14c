package lifecycle

import "fmt"

// bypassingFrontEnd returns an error if a Service's own annotations show a load balancer that sends only to
// pods. It passes both the nodes' rules and the placeholder by, so its clients wake nothing.
func (s *service) bypassingFrontEnd() error {
	const (
		awsPrefix = "service.beta.kubernetes.io/aws-load-balancer-"
		remedy    = "so its clients cannot wake the Service; have it send to the nodes, or put an ingress controller between"
	)
	a := s.Annotations
	switch {
	case a[awsPrefix+"nlb-target-type"] == "ip" || a[awsPrefix+"type"] == "nlb-ip" || a["alb.ingress.kubernetes.io/target-type"] == "ip":
		return fmt.Errorf("an AWS load balancer with IP targets sends only to pods, %s", remedy)
	// GKE gives every Service the first, and the second only to those that have a group.
	case a["cloud.google.com/neg"] != "" && a["cloud.google.com/neg-status"] != "":
		return fmt.Errorf("a GKE network endpoint group sends only to pods, %s", remedy)
	}
	return nil
}
