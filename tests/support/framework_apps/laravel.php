<?php

namespace App\Jobs;

require 'Illuminate/Queue/autoload.php';
require 'Illuminate/Events/autoload.php';

use Illuminate\Container\Container;
use Illuminate\Contracts;
use Illuminate\Database;
use Illuminate\Queue;
use Illuminate\Support\Facades\Facade;
use Symfony\Component\Console;

class Charge
{
    use Queue\InteractsWithQueue;

    public $tries = 1, $backoff, $timeout, $retryUntil;
    private $secret = 'hunter2';

    public function __construct(public string $does) {}

    public function handle()
    {
        match ($this->does) {
            'succeed' => null,
            'release' => $this->release(30),
            'die' => posix_kill(getmypid(), 9),
            default => throw new \RuntimeException($this->does),
        };
    }
}

class Reporter implements Contracts\Debug\ExceptionHandler
{
    public function report(\Throwable $e) {}
    public function shouldReport(\Throwable $e) { return false; }
    public function render($request, \Throwable $e) {}
    public function renderForConsole($output, \Throwable $e) {}
}

$app = Container::setInstance(new Container());
$app->instance(Contracts\Container\Container::class, $app);
$app->instance('events', $events = new \Illuminate\Events\Dispatcher($app));
$app->instance(Contracts\Events\Dispatcher::class, $events);
$app->instance(Contracts\Bus\Dispatcher::class, new \Illuminate\Bus\Dispatcher($app));
$database = new Database\Capsule\Manager($app);
$database->addConnection(['driver' => 'pgsql', 'database' => getenv('PGDATABASE'), 'prefix' => getenv('PREFIX') ?: '']);
$app->instance('db', $db = $database->getDatabaseManager());
Facade::setFacadeApplication($app);
$capsule = new Queue\Capsule\Manager($app);
$capsule->addConnection(['driver' => 'database', 'table' => 'jobs', 'queue' => 'default', 'retry_after' => 90], 'database');
$app->instance('queue', $queues = $capsule->getQueueManager());
$app->instance('queue.failer', $failer = new Queue\Failed\DatabaseUuidFailedJobProvider($db, 'default', 'failed_jobs'));
$events->listen(fn (Queue\Events\JobFailed $event) =>
    $failer->log($event->connectionName, $event->job->getQueue(), $event->job->getRawBody(), $event->exception));

if ($argv[1] !== 'play') {
    $artisan = new \Illuminate\Console\Application($app, $events, '8');
    $artisan->add(new Queue\Console\RetryCommand());
    exit($artisan->run(new Console\Input\ArgvInput(), new Console\Output\ConsoleOutput()));
}

$verbs = [
    'migrate' => function () {
        class_alias(\Illuminate\Support\Facades\Schema::class, 'Schema');
        foreach (['jobs' => 'Jobs', 'failed_jobs' => 'FailedJobs'] as $table => $class) {
            $stub = file_get_contents("Illuminate/Queue/Console/stubs/$table.stub", true);
            eval('?>' . strtr($stub, ['{{table}}' => $table, '{{tableClassName}}' => $class]));
            (new ("Create{$class}Table"))->up();
        }
    },
    'add' => function ($queue, $count, $does, $settings = []) use ($queues) {
        $job = new Charge($does);
        foreach ($settings as $name => $value) {
            $job->$name = $value;
        }
        $queues->connection('database')->bulk(array_fill(0, $count, $job), '', $queue);
    },
    'work' => function ($queue, $count) use ($queues, $events) {
        $worker = new Queue\Worker($queues, $events, new Reporter(), fn () => false);
        while ($count--) {
            $worker->runNextJob('database', $queue, new Queue\WorkerOptions(sleep: 0));
        }
    },
];
foreach (json_decode($argv[2], true) as $step) {
    $verbs[array_shift($step)](...$step);
}
