package workload

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// These annotations of a pod tell the cluster autoscaler that the data in all of its volumes, or in some, may go.
const (
	safeToEvict        = "cluster-autoscaler.kubernetes.io/safe-to-evict"
	safeToEvictVolumes = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
)

// A purpose is what a name or a path says that a folder is for.
type purpose int

const (
	unknownPurpose purpose = iota
	// mayBeData is for a folder in which an init container's files and the users' are often mixed.
	mayBeData
	data
	scratch
)

// wordsFor has the words that show each purpose.
var wordsFor = [...][]string{
	mayBeData: {"home", "www", "content", "files", "volume"},
	data: {
		"data", "datadir", "pgdata", "db", "database", "storage", "store", "persist", "persistent", "persistence", "uploads", "media", "wal", "journal", "buffer",
		"backup", "backups",
	},
	scratch: {
		"tmp", "temp", "tmpdir", "tmpfs", "scratch", "cache", "caches", "log", "logs", "varlog", "run", "varrun", "pid", "lock", "sock", "socket", "sockets", "shm", "dshm",
		"conf", "config", "configs", "configuration", "etc", "cert", "certs", "tls", "ssl", "secret", "secrets", "token", "bin", "plugins",
	},
}

// These folders have data, although they are named like scratch space. Kafka calls its topics logs, and many images for
// home servers keep their database in /config.
var kafkaFolders = []string{"kafka-logs", "kraft-combined-logs"}

const wholeState = "/config"

func purposeOfName(name string) (found purpose) {
	if slices.Contains(kafkaFolders, name) {
		return data
	}
	hasData := false
	for _, word := range strings.FieldsFunc(strings.ToLower(name), func(r rune) bool { return !unicode.IsLetter(r) }) {
		for p, words := range wordsFor {
			if slices.Contains(words, word) {
				found, hasData = max(found, purpose(p)), hasData || purpose(p) == data
			}
		}
	}
	if hasData && found == scratch { // as log-storage
		return mayBeData
	}
	return found
}

// purposeOfPath goes by the innermost folder whose name says anything.
func purposeOfPath(path string) purpose {
	for _, folder := range slices.Backward(strings.Split(path, "/")) {
		if found := purposeOfName(folder); found != unknownPurpose {
			return found
		}
	}
	if strings.HasPrefix(path, "/var/lib/") {
		return data
	}
	return unknownPurpose
}

func purposeOfMount(m corev1.VolumeMount) purpose {
	byName := cmp.Or(purposeOfName(m.SubPath), purposeOfName(m.Name))
	switch byPath := purposeOfPath(m.MountPath); {
	case byName == data:
		return data
	case strings.TrimSuffix(m.MountPath, "/") == wholeState:
		return unknownPurpose
	case byName == scratch && byPath == data && purposeOfName(m.SubPath) != scratch: // as a volume named logs, at /data
		return mayBeData
	default:
		return max(byName, byPath)
	}
}

// LocalData is what ends with a workload's pods. It is zero if they have only scratch space.
type LocalData struct {
	// Where is as in "the emptyDir cart, at /data".
	Where string
	// MayGo is set if the pods tell the cluster autoscaler that all of it may.
	MayGo bool
}

func localDataOf(template *corev1.PodTemplateSpec) (found LocalData) {
	allMayGo := strings.EqualFold(template.Annotations[safeToEvict], "true")
	mayGo := strings.FieldsFunc(template.Annotations[safeToEvictVolumes], func(r rune) bool { return r == ',' || r == ' ' })
	for _, v := range template.Spec.Volumes {
		kind := "emptyDir"
		if v.Ephemeral != nil {
			kind = "ephemeral volume"
		} else if v.EmptyDir == nil {
			continue
		}
		if path := dataIn(v.Name, &template.Spec); path != "" && (found.Where == "" || found.MayGo) {
			found = LocalData{fmt.Sprintf("the %s %s, at %.200s", kind, v.Name, path), allMayGo || slices.Contains(mayGo, v.Name)}
		}
	}
	return found
}

// dataIn returns the first path at which a running container can write to a volume, and that may not be scratch space.
func dataIn(volume string, pod *corev1.PodSpec) string {
	var running, initial []corev1.VolumeMount
	for i, c := range slices.Concat(pod.InitContainers, pod.Containers) {
		mounts := slices.DeleteFunc(slices.Clone(c.VolumeMounts), func(m corev1.VolumeMount) bool { return m.Name != volume || m.ReadOnly })
		if i >= len(pod.InitContainers) || ptr.Deref(c.RestartPolicy, "") == corev1.ContainerRestartPolicyAlways {
			running = append(running, mounts...)
		} else if !onlySetsPermissions(c) {
			initial = append(initial, mounts...)
		}
	}
	// One volume that is divided among many folders, with /tmp among them, makes up for a root that is read-only.
	isDivided := slices.ContainsFunc(running, func(m corev1.VolumeMount) bool { return m.MountPath == "/tmp" }) && purposeOfName(volume) != data
	for _, m := range running {
		isFilled := slices.ContainsFunc(initial, func(other corev1.VolumeMount) bool { return other.SubPath == "" || other.SubPath == m.SubPath })
		switch p := purposeOfMount(m); {
		case p == scratch, p != data && isDivided, p == unknownPurpose && isFilled:
		default:
			return m.MountPath
		}
	}
	return ""
}

var (
	setsPermissions = regexp.MustCompile(`perm|chown|chmod`)
	writesFiles     = regexp.MustCompile(`\b(cp|tar|git|rsync|curl|wget|sed|envsubst)\b|>`)
)

func onlySetsPermissions(c corev1.Container) bool {
	command := strings.Join(slices.Concat(c.Command, c.Args), " ")
	return setsPermissions.MatchString(c.Name) || setsPermissions.MatchString(command) && !writesFiles.MatchString(command)
}
