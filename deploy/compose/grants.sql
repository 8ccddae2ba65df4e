-- Run this in the queue's database, as its owner or a superuser. It is safe to run again.
DO $do$ BEGIN CREATE ROLE "queue_doctor" LOGIN; EXCEPTION WHEN duplicate_object THEN NULL; END $do$;
-- Give the role a password. In psql: \password "queue_doctor"
-- A grant on a partitioned table covers the partitions that are added later.
GRANT USAGE ON SCHEMA "pgboss" TO "queue_doctor";
GRANT SELECT ON "pgboss".job, "pgboss".queue, "pgboss".schedule, "pgboss".version TO "queue_doctor";
DO $do$ BEGIN GRANT SELECT ON "pgboss".job_dependency TO "queue_doctor"; EXCEPTION WHEN undefined_table THEN NULL; END $do$;
DO $do$ BEGIN GRANT SELECT ON "pgboss".instance TO "queue_doctor"; EXCEPTION WHEN undefined_table THEN NULL; END $do$;
DO $do$ BEGIN GRANT SELECT ON "pgboss".bam TO "queue_doctor"; EXCEPTION WHEN undefined_table THEN NULL; END $do$;
DO $do$ BEGIN GRANT SELECT ON "pgboss".warning TO "queue_doctor"; EXCEPTION WHEN undefined_table THEN NULL; END $do$;
DO $do$ BEGIN PERFORM expire_in FROM "pgboss".job LIMIT 0; GRANT SELECT ON "pgboss".archive TO "queue_doctor"; EXCEPTION WHEN undefined_table OR undefined_column THEN NULL; END $do$;
