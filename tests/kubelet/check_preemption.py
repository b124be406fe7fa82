"""Containers really run here. `make test-kubelet` starts the kubelet that this needs; no other run collects it."""

import os
import subprocess
from pathlib import Path

import gpufleet

from support.kubernetes import job
from support.serving import saved, until

SAVING = 4  # seconds, which is longer than the kubelet gives a container that has no grace time

TRAIN = f"""
if [ -e /out/checkpoint ]; then echo "resumed $NVIDIA_VISIBLE_DEVICES" >>/out/log; exit 0; fi
trap 'sleep {SAVING}; touch /out/checkpoint; echo saved >>/out/log; exit 143' TERM
echo "started $NVIDIA_VISIBLE_DEVICES" >>/out/log
while true; do sleep 0.1; done
"""


def running(name, script, gpus, **options):
    volumes = [{"name": "out", "hostPath": {"path": str(Path.cwd())}}]
    manifest = job(name, gpus, hostNetwork=True, terminationGracePeriodSeconds=30, volumes=volumes, **options)
    manifest["spec"]["template"]["spec"]["containers"][0] |= {
        "image": "localhost/busybox:1",
        "command": ["sh", "-c", script],
        "volumeMounts": [{"name": "out", "mountPath": "/out"}],
    }
    return manifest


def kubectl(*words):
    subprocess.run(["kubectl", *words], check=True, capture_output=True, timeout=150)


def test_a_job_sees_its_gpus_is_preempted_with_its_grace_time_and_runs_again_to_its_end():
    train = running("train", TRAIN, 8, marks={"gpufleet/checkpointable": "true"})
    train["spec"]["podFailurePolicy"] = {
        "rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]
    }
    urgent = running("urgent", 'echo "urgent $NVIDIA_VISIBLE_DEVICES" >>/out/log', 2, priorityClassName="high")
    fleet = saved(
        {"clusters": [{"name": "k", "backend": {"kind": "kubernetes", "kubeconfig": os.environ["KUBECONFIG"]}}]}
    )
    kubectl("create", "priorityclass", "high", "--value=1000")
    with gpufleet.serve(fleet, port=0):
        kubectl("apply", "-f", saved(train, "train.yaml"))
        until(Path("log").exists, 120)
        kubectl("apply", "-f", saved(urgent, "urgent.yaml"))
        kubectl("wait", "--for=condition=Complete", "--timeout=140s", "job/urgent", "job/train")

    lines = [line.partition(" ") for line in Path("log").read_text().splitlines()]
    gpus = [(word, len({name for name in names.split(",") if name.startswith("GPU-")})) for word, _, names in lines]
    assert gpus == [("started", 8), ("saved", 0), ("urgent", 2), ("resumed", 8)]
