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

while read -r template manifest; do
	text=$(render "$template")
	if [ "${1:-}" != --check ]; then
		echo "$text" >"deploy/$manifest"
	elif ! diff --unified "deploy/$manifest" - <<<"$text"; then
		echo "deploy/$manifest is not what the chart gives; run make manifests" >&2
		exit 1
	fi
done <<-END
	agent.yaml agent/daemonset.yaml
	agent-rbac.yaml agent/rbac.yaml
	controller.yaml controller/deployment.yaml
	controller-admission.yaml controller/admission.yaml
	controller-budget.yaml controller/budget.yaml
	controller-crd.yaml controller/crd.yaml
	controller-rbac.yaml controller/rbac.yaml
	reports.yaml controller/reports.yaml
END
