package workload

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func templateOf(t *testing.T, text string) *corev1.PodTemplateSpec {
	template := &corev1.PodTemplateSpec{}
	if err := yaml.UnmarshalStrict([]byte(text), template); err != nil {
		t.Fatal(err)
	}
	return template
}

func TestWhichEmptyDirsHaveData(t *testing.T) {
	// A mount is PATH or PATH:SUBPATH.
	mounts := func(volume, text string) (all []corev1.VolumeMount) {
		for mount := range strings.FieldsSeq(text) {
			path, subPath, _ := strings.Cut(mount, ":")
			all = append(all, corev1.VolumeMount{Name: volume, MountPath: path, SubPath: subPath})
		}
		return all
	}
	for _, c := range []struct {
		volume, mounts string
		// init is the name and the command of an init container that mounts the whole volume.
		init string
		// want is the path that has data, or "".
		want string
	}{
		{"cart", "/data", "", "/data"},
		{"data", "/srv/shop", "", "/srv/shop"},
		{"pg", "/var/lib/postgresql", "", "/var/lib/postgresql"},
		{"anything", "/srv/shop", "", "/srv/shop"},
		{"state", "/home/node/.n8n", "copy-defaults", "/home/node/.n8n"},
		{"site", "/var/www/html", "copy-code", "/var/www/html"},
		{"broker", "/tmp/kafka-logs", "", "/tmp/kafka-logs"},
		{"broker", "/tmp/kraft-combined-logs", "", "/tmp/kraft-combined-logs"},
		{"logs", "/data", "", "/data"},
		{"logs", "/data:pg", "", "/data"},
		{"log-storage", "/loki", "", "/loki"},
		{"config-db", "/bitnami/postgresql", "", "/bitnami/postgresql"},
		{"mysql", "/bitnami/mysql", "init chown -R 1001 /out", "/bitnami/mysql"},
		{"config", "/config", "", "/config"},
		{"buffer", "/var/log/fluentd", "", "/var/log/fluentd"},
		{"storage", "/var/lib/grafana", "copy-dashboards", "/var/lib/grafana"},
		{"shop", "/srv/shop", "volume-permissions", "/srv/shop"},
		{"empty-dir", "/tmp:tmp-dir /opt/shop/data:app-data-dir", "", "/opt/shop/data"},
		{"shop-data", "/tmp:tmp /srv/shop:shop", "", "/srv/shop"},

		{"unused", "", "", ""},
		{"any", "/tmp /var/run /var/cache/nginx /var/log/app /dev/shm /var/run/postgresql /data/tmp /var/lib/nginx/tmp", "", ""},
		{"model-cache", "/models", "", ""},
		{"tmp-data", "/tmp", "", ""},
		{"php-socket", "/php", "", ""},
		{"config", "/config", "render-config", ""},
		{"site", "/opt/site", "init cp -r /site /out && chown -R 1001 /out", ""},
		{"rendered", "/opt/shop/settings", "render", ""},
		{"empty-dir", "/tmp:tmp-dir /opt/shop/conf:app-conf-dir /opt/shop/server:app-server-dir /.mc:app-mc-dir", "", ""},
	} {
		template := &corev1.PodTemplateSpec{Spec: corev1.PodSpec{
			Containers: []corev1.Container{{VolumeMounts: mounts(c.volume, c.mounts)}},
			Volumes:    []corev1.Volume{{Name: c.volume, VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}},
		}}
		if words := strings.Fields(c.init); len(words) > 0 {
			template.Spec.InitContainers = []corev1.Container{{Name: words[0], Command: words[1:], VolumeMounts: mounts(c.volume, "/out")}}
		}
		if _, got, _ := strings.Cut(localDataOf(template).Where, ", at "); got != c.want {
			t.Errorf("%+v has data at %q", c, got)
		}
	}
}

func TestWhatElseDecidesOnLocalData(t *testing.T) {
	const (
		writes    = "containers: [{volumeMounts: [{name: a, mountPath: /data}]}]"
		emptyDir  = "emptyDir: {}"
		mayGo     = ", which may go"
		inDataDir = "the emptyDir a, at /data"
	)
	for name, c := range map[string]struct{ annotations, containers, volume, want string }{
		"an ephemeral volume":        {"", writes, "ephemeral: {}", "the ephemeral volume a, at /data"},
		"memory":                     {"", writes, "emptyDir: {medium: Memory}", inDataDir},
		"a claim":                    {"", writes, "persistentVolumeClaim: {claimName: a}", ""},
		"a mount that is read-only":  {"", "containers: [{volumeMounts: [{name: a, mountPath: /data, readOnly: true}]}]", emptyDir, ""},
		"only an init container":     {"", "initContainers: [{volumeMounts: [{name: a, mountPath: /data}]}]", emptyDir, ""},
		"a sidecar":                  {"", "initContainers: [{restartPolicy: Always, volumeMounts: [{name: a, mountPath: /data}]}]", emptyDir, inDataDir},
		"a pod that may be evicted":  {safeToEvict + `: "true"`, writes, emptyDir, inDataDir + mayGo},
		"a volume that may go":       {safeToEvictVolumes + `: "b, a"`, writes, emptyDir, inDataDir + mayGo},
		"another volume that may go": {safeToEvictVolumes + `: "b"`, writes, emptyDir, inDataDir},
	} {
		template := templateOf(t, fmt.Sprintf("{metadata: {annotations: {%s}}, spec: {%s, volumes: [{name: a, %s}]}}", c.annotations, c.containers, c.volume))
		if got := localDataOf(template); got.Where != strings.TrimSuffix(c.want, mayGo) || got.MayGo != strings.HasSuffix(c.want, mayGo) {
			t.Errorf("%s: got %+v, want %q", name, got, c.want)
		}
	}
}
