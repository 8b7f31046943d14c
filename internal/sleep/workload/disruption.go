package workload

import (
	"strings"
)

// karpenterKeys are its present annotation and the earlier one. Besides "true", the first may have a duration.
var karpenterKeys = []string{"karpenter.sh/do-not-disrupt", "karpenter.sh/do-not-evict"}

// DoNotDisrupt returns the annotation by which a pod asks node autoscalers not to stop it, or "".
func DoNotDisrupt(annotations map[string]string) string {
	isFalse := func(key string) bool { return strings.EqualFold(strings.TrimSpace(annotations[key]), "false") }
	for _, key := range karpenterKeys {
		if annotations[key] != "" && !isFalse(key) {
			return key
		}
	}
	if isFalse(safeToEvict) {
		return safeToEvict
	}
	return ""
}
