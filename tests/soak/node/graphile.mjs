import { Logger, makeWorkerUtils, run } from 'graphile-worker'
import pg from 'pg'

export async function open (pool, queues, handle) {
  const pgPool = new pg.Pool({ ...pool, max: 10 }).on('error', console.error)
  pgPool.on('connect', client => client.on('error', console.error))
  const options = { pgPool, logger: new Logger(() => () => {}), noHandleSignals: true }
  const utils = await makeWorkerUtils(options)
  await utils.migrate()
  return {
    send: (identifier, jobs) => utils.addJobs(jobs.map(({ data, key, runAt }) =>
      ({ identifier, payload: data, queueName: key, runAt: runAt && new Date(runAt) }))),
    async work (names) {
      const task = name => (data, { job, abortSignal }) => handle(name, data, job.attempts - 1, abortSignal)
      // A bulk load that shared the others' slots would hold them up, which is a fault.
      const groups = [true, false].map(isBulk => names.filter(name => Boolean(queues[name].bulk) === isBulk))
      const runners = await Promise.all(groups.filter(group => group.length).map(group => run({
        ...options,
        concurrency: Math.min(6, group.length),
        taskList: Object.fromEntries(group.map(name => [name, task(name)])),
        crontab: group.filter(name => queues[name].cron).map(name => `${queues[name].cron} ${name}`).join('\n') || '#'
      })))
      return () => Promise.all(runners.map(runner => runner.stop()))
    }
  }
}
