#!/usr/bin/env bash
# Writes the manifests of the kustomize folders from the chart. With --check it writes nothing, and fails if they differ.
set -euo pipefail
cd "$(dirname "$0")/.."

# The folders are the chart's mode replace. They name the image in deploy/image, and take the two values that
# differ between clusters from a ConfigMap, which deploy/kustomization.yaml makes.
render() {
	echo "# make manifests generates this file from deploy/chart/templates/$1."
	helm template wakeproxy deploy/chart --show-only "templates/$1" \
		--set image=wakeproxy-image,mode=replace,agent.metricsPort=10249,apiServer=https://api-server.invalid,clusterCIDR=0.0.0.0/0 |
		sed -E -e '1d; /^# Source: /d' \
			-e 's|https://api-server\.invalid|$(API_SERVER)|; s|(--cluster-cidr=)0\.0\.0\.0/0|\1$(CLUSTER_CIDR)|' \
			-e 's|^( +)env:$|\1envFrom:\n\1  - configMapRef: {name: wakeproxy}\n&|' |
		sed -E 's/ +$//; /^$/d'
}

mode=${1:-}
put() {
	if [ "$mode" != --check ]; then
		echo "$2" >"deploy/$1"
	elif ! diff --unified "deploy/$1" - <<<"$2"; then
		echo "deploy/$1 is out of date; run make manifests" >&2
		exit 1
	fi
}

# Go cannot embed a file from the chart, and a chart cannot read one outside its folder.
kinds=internal/sleep/workload/kinds.yaml
put chart/files/kinds.yaml "$(echo "# make manifests copies this file from $kinds." && cat $kinds)"

while read -r template manifest; do
	text=$(render "$template")
	put "$manifest" "$text"
done <<-END
	agent.yaml agent/daemonset.yaml
	agent-rbac.yaml agent/rbac.yaml
	controller.yaml controller/deployment.yaml
	controller-admission.yaml controller/admission.yaml
	controller-budget.yaml controller/budget.yaml
	controller-crd.yaml controller/crd.yaml
	controller-config.yaml controller/config.yaml
	controller-rbac.yaml controller/rbac.yaml
	reports.yaml controller/reports.yaml
END
