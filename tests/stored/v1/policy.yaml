version: 1
name: stored
base: auto
clairvoyant: true
stages:
  share: recent-use
  room: {max_restarts: 3}
  reserve: {use: backfill, quantile: 0.95}
