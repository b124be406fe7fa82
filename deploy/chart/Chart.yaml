apiVersion: v2
name: gpufleet
description: A scheduler for GPU fleets, with gangs, quotas, backfill and moves.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">= 1.30.0-0"
