// Package naming is the only way from an object's text to a comment or a name in a rule.
package naming

import (
	"crypto/sha256"
	"encoding/base32"
	"encoding/binary"
	"strings"

	"github.com/wakeproxy/wakeproxy/rules"
)

// maxLabel is the longest comment that nft loads.
const maxLabel = 128

// Label names a Service's port, for comments. It
// lets through nothing that nft or iptables-restore would interpret.
func Label(service rules.Name, port string) string {
	label := service.Namespace + "/" + service.Name
	if port != "" {
		label += ":" + port
	}
	label = strings.Map(func(r rune) rune {
		if 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || strings.ContainsRune("-./:", r) {
			return r
		}
		return '_'
	}, label)
	return label[:min(len(label), maxLabel)]
}

var digits = base32.NewEncoding("abcdefghijklmnopqrstuvwxyz234567").WithPadding(base32.NoPadding)

// Digest returns 16 characters that identify the parts, for the names of chains and sets. It is
// cryptographic because tenants choose the names of their Services. Affinity in the kernel is
// found again by these names, so the result must never change.
func Digest(parts ...string) string {
	sum := sumOf(parts)
	return digits.EncodeToString(sum[:10])
}

// Number is Digest for a rule that needs a number. Its result must never change either.
func Number(parts ...string) uint64 {
	sum := sumOf(parts)
	return binary.BigEndian.Uint64(sum[:])
}

func sumOf(parts []string) [sha256.Size]byte {
	return sha256.Sum256([]byte(strings.Join(parts, "\x00")))
}
