package group

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// A portProtocol is what a TCP port seems to carry.
type portProtocol int

const (
	unknownProtocol portProtocol = iota
	plainHTTP
	otherProtocol
)

var httpAppProtocols = []string{"http", "ws", "kubernetes.io/ws"}

// otherProtocols has the usual names and numbers of ports that carry no plain HTTP/1.
var otherProtocols = map[string][]int32{
	"amqp": {5671, 5672}, "cql": {9042}, "grpc": {50051}, "h2c": nil, "http2": nil, "https": {443, 8443}, "kafka": {9092}, "ldap": {389, 636},
	"mariadb": nil, "memcache": nil, "memcached": {11211}, "mongo": nil, "mongodb": {27017}, "mqtt": {1883, 8883}, "mssql": {1433},
	"mysql": {3306}, "nats": {4222}, "oracle": {1521}, "pgbouncer": {6432}, "postgres": nil, "postgresql": {5432}, "redis": {6379, 26379},
	"smtp": {25, 587}, "ssh": {22}, "tls": nil, "valkey": nil, "zookeeper": {2181},
}

// protocolOf goes by a port's appProtocol, then by the last word of its name, as in tcp-redis, and then by its numbers.
// A name such as redis-ui is not that of a protocol.
func protocolOf(p corev1.ServicePort) portProtocol {
	appProtocol, words := strings.ToLower(ptr.Deref(p.AppProtocol, "")), strings.Split(p.Name, "-")
	_, namedForOther := otherProtocols[words[len(words)-1]]
	switch {
	case slices.Contains(httpAppProtocols, appProtocol), appProtocol == "" && slices.Contains(words, "http"):
		return plainHTTP
	case appProtocol != "" || namedForOther:
		return otherProtocol
	case p.Port == 80:
		return plainHTTP
	}
	for _, numbers := range otherProtocols {
		if slices.Contains(numbers, p.Port) || slices.Contains(numbers, p.TargetPort.IntVal) {
			return otherProtocol
		}
	}
	return unknownProtocol
}

// relayablePorts returns the TCP ports whose connections are held.
func (s *Service) relayablePorts() []corev1.ServicePort {
	ignored := s.Policy.IgnoredPorts(s.Spec.Ports)
	return slices.DeleteFunc(slices.Clone(s.Spec.Ports), func(p corev1.ServicePort) bool {
		return cmp.Or(p.Protocol, corev1.ProtocolTCP) != corev1.ProtocolTCP || slices.Contains(ignored, p.Name)
	})
}

// countPorts returns how many of the relayable ports carry each protocol.
func (s *Service) countPorts() map[portProtocol]int {
	counts := map[portProtocol]int{}
	for _, p := range s.relayablePorts() {
		counts[protocolOf(p)]++
	}
	return counts
}
