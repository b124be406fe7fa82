PRAGMA application_id = 1735423334;
BEGIN TRANSACTION;
CREATE TABLE audit (number INTEGER PRIMARY KEY, time REAL NOT NULL, action TEXT NOT NULL,
        user TEXT NOT NULL, token TEXT NOT NULL, address TEXT NOT NULL, details TEXT NOT NULL);
INSERT INTO "audit" VALUES(1,1.79821691787698578835e+09,'drain','ben','f09dac86adc5','127.0.0.1','{"cluster": "c", "node": "n0"}');
CREATE TABLE bills (
            job TEXT NOT NULL, cloud TEXT NOT NULL, start REAL NOT NULL, until REAL NOT NULL,
            hourly REAL NOT NULL, transfer REAL NOT NULL);
INSERT INTO "bills" VALUES('2','sky',1000000.0,1001800.0,16.0,0.0);
CREATE TABLE happenings (time REAL NOT NULL, job TEXT NOT NULL, kind TEXT NOT NULL, text TEXT NOT NULL);
INSERT INTO "happenings" VALUES(1000000.0,'1','submitted','submitted by ada');
INSERT INTO "happenings" VALUES(1000000.0,'1','start','starts on n0 of c');
INSERT INTO "happenings" VALUES(1000000.0,'2','submitted','submitted by ada');
INSERT INTO "happenings" VALUES(1000000.0,'2','burst','starts in sky, at 16 an hour');
INSERT INTO "happenings" VALUES(1000000.0,'1','sent','sent to c as gpufleet-1-ae382dde');
INSERT INTO "happenings" VALUES(1000000.0,'2','sent','sent to c as gpufleet-2-6a767659');
INSERT INTO "happenings" VALUES(1001800.0,'2','succeeded','succeeded');
INSERT INTO "happenings" VALUES(1001800.0,'3','submitted','submitted by ada');
INSERT INTO "happenings" VALUES(1001800.0,'3','burst','starts in sky, at 8 an hour');
INSERT INTO "happenings" VALUES(1001800.0,'4','submitted','submitted by ada');
INSERT INTO "happenings" VALUES(1001800.0,'3','sent','sent to c as gpufleet-3-5be559e6');
CREATE TABLE history (
            id TEXT NOT NULL, user TEXT NOT NULL, job TEXT NOT NULL, view TEXT NOT NULL,
            duration REAL, finished INTEGER NOT NULL);
INSERT INTO "history" VALUES('2','ada','{"id": "2", "submit_time": 1000000.0, "request": {"gpus": 8000, "cpus": 0, "memory": 0, "workers": 0, "gpu_types": [], "clusters": [], "network": "", "collective": "ring", "nodes": null, "spread": false}, "cluster": "", "user": "ada", "team": "", "name": "", "priority": 0, "time_limit": 3600.0, "checkpointable": false, "comm_share": 0.0, "profile": "", "may_burst": true, "data": 0, "may_preempt": true}','{"id": "2", "name": "", "user": "ada", "team": "", "phase": "succeeded", "gpus": 8.0, "priority": 0, "checkpointable": false, "managed": true, "submitted": true, "cluster": "sky", "local_name": "gpufleet-2-6a767659", "seats": [], "cause": "", "reason": "", "submit_time": 1000000.0, "start_time": 1000000.0, "end_time": 1001800.0, "restarts": 0, "cost": 8.0, "expected_start": null}',1800.0,1);
CREATE TABLE jobs (id TEXT NOT NULL UNIQUE, record TEXT NOT NULL);
INSERT INTO "jobs" VALUES('1','{"name": "gpufleet-1-ae382dde", "site": "c", "delivered": true, "managed": true, "cancelled_by": "", "runs": 1, "progress": 0.0, "first_start": 1000000.0, "cost": 0.0, "job": {"id": "1", "submit_time": 1000000.0, "request": {"gpus": 8000, "cpus": 0, "memory": 0, "workers": 0, "gpu_types": [], "clusters": [], "network": "", "collective": "ring", "nodes": null, "spread": false}, "cluster": "", "user": "ada", "team": "", "name": "", "priority": 0, "time_limit": null, "checkpointable": false, "comm_share": 0.0, "profile": "", "may_burst": true, "data": 0, "may_preempt": true}, "submission": {"user": "ada", "kind": "memory", "body": {"gpus": 8}, "name": "", "team": "", "priority": null, "checkpointable": null, "time_limit": null, "clusters": [], "key": "once"}, "run": {"seats": [["n0", 8000, 0, 0, [0, 1, 2, 3, 4, 5, 6, 7]]], "since": 1000000.0, "wiring": null, "routes": null, "confirmed": true}}');
INSERT INTO "jobs" VALUES('3','{"name": "gpufleet-3-5be559e6", "site": "c", "delivered": true, "managed": true, "cancelled_by": "", "runs": 1, "progress": 0.0, "first_start": 1001800.0, "cost": 0.0, "job": {"id": "3", "submit_time": 1001800.0, "request": {"gpus": 4000, "cpus": 0, "memory": 0, "workers": 0, "gpu_types": [], "clusters": [], "network": "", "collective": "ring", "nodes": null, "spread": false}, "cluster": "", "user": "ada", "team": "", "name": "", "priority": 0, "time_limit": 7200.0, "checkpointable": false, "comm_share": 0.0, "profile": "", "may_burst": true, "data": 0, "may_preempt": true}, "submission": {"user": "ada", "kind": "memory", "body": {"gpus": 4}, "name": "", "team": "", "priority": null, "checkpointable": null, "time_limit": 7200.0, "clusters": [], "key": ""}, "run": {"seats": [], "since": 1001800.0, "wiring": null, "routes": null, "confirmed": true, "quote": {"cloud": "sky", "instance": "", "machines": 0, "gpus": 4000, "spot": false, "hourly": 8.0, "transfer": 0.0}, "rented": [1001800.0, 1009000.0]}}');
INSERT INTO "jobs" VALUES('4','{"name": "gpufleet-4-d8739899", "site": "", "delivered": false, "managed": true, "cancelled_by": "", "runs": 0, "progress": 0.0, "first_start": null, "cost": 0.0, "job": {"id": "4", "submit_time": 1001800.0, "request": {"gpus": 8000, "cpus": 0, "memory": 0, "workers": 0, "gpu_types": [], "clusters": [], "network": "", "collective": "ring", "nodes": null, "spread": false}, "cluster": "", "user": "ada", "team": "", "name": "", "priority": 0, "time_limit": null, "checkpointable": false, "comm_share": 0.0, "profile": "", "may_burst": true, "data": 0, "may_preempt": true}, "submission": {"user": "ada", "kind": "memory", "body": {"gpus": 8}, "name": "", "team": "", "priority": null, "checkpointable": null, "time_limit": null, "clusters": ["c"], "key": ""}, "run": null}');
CREATE TABLE keys (user TEXT NOT NULL, key TEXT NOT NULL, id TEXT NOT NULL, PRIMARY KEY (user, key));
INSERT INTO "keys" VALUES('ada','once','1');
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "meta" VALUES('term','1');
INSERT INTO "meta" VALUES('fleet','"version: 1\nclusters:\n- name: c\n  nodes:\n  - count: 1\n    gpus: 8\n    names: [n0]\nclouds:\n- {name: sky, price_per_gpu_hour: 2.0}\nspending_cap: {amount: 100, period: 86400, lease: 3600.0}\n"');
INSERT INTO "meta" VALUES('last_job','4');
INSERT INTO "meta" VALUES('drained','[["c", "n0"]]');
CREATE TABLE schema (part TEXT PRIMARY KEY, version INTEGER NOT NULL);
INSERT INTO "schema" VALUES('live',1);
INSERT INTO "schema" VALUES('tokens',1);
INSERT INTO "schema" VALUES('audit',1);
CREATE TABLE tokens (hash TEXT PRIMARY KEY, token TEXT NOT NULL);
INSERT INTO "tokens" VALUES('9143208767d378985f2b92c259db5c3aa501f4a7c4a716085693e3c9117131cf','{"user": "ben", "admin": false, "read_only": false, "teams": ["vision"], "max_priority": 0, "expires": null, "revoked": null, "id": "f09dac86adc5", "created": 1000000.0}');
CREATE INDEX history_by_id ON history (id);
CREATE INDEX happenings_by_job ON happenings (job);
COMMIT;
