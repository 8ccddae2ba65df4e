<?php

namespace App\Message;

foreach (['Messenger', 'Messenger/Bridge/Doctrine', 'EventDispatcher', 'Console'] as $component) {
    require_once "Symfony/Component/$component/autoload.php";
}
require_once 'Doctrine/DBAL/autoload.php';

use Symfony\Component\Console;
use Symfony\Component\EventDispatcher\EventDispatcher;
use Symfony\Component\Messenger as M;
use Symfony\Component\Messenger\Bridge\Doctrine\Transport as Doctrine;
use Symfony\Contracts\Service;

class Charge
{
    private $secret = 'hunter2';

    public function __construct(public string $does) {}
}

function locator(array $services)
{
    return new class(array_map(fn ($each) => fn () => $each, $services)) implements Service\ServiceProviderInterface {
        use Service\ServiceLocatorTrait;

        public function getProvidedServices(): array { return array_map(fn () => '?', $this->factories); }
    };
}

$database = \Doctrine\DBAL\DriverManager::getConnection([
    'driver' => 'pdo_pgsql', 'dbname' => getenv('PGDATABASE'), 'user' => getenv('PGUSER'), 'password' => getenv('PGPASSWORD'),
]);
$transport = fn ($queue) => new Doctrine\DoctrineTransport(
    new Doctrine\Connection(['queue_name' => $queue], $database), new M\Transport\Serialization\PhpSerializer());
$failureQueue = getenv('FAILURE_QUEUE') ?: 'failed';
$bus = new M\MessageBus([
    new M\Middleware\FailedMessageProcessingMiddleware(),
    new M\Middleware\HandleMessageMiddleware(new M\Handler\HandlersLocator([Charge::class => [
        fn (Charge $message) => match (getenv('FIXED') ? 'succeed' : $message->does) {
            'succeed' => null,
            'die' => posix_kill(getmypid(), 9),
            default => throw new \RuntimeException($message->does),
        },
    ]])),
]);

if ($argv[1] !== 'play') {
    $console = new Console\Application();
    $failed = locator(['failed' => $transport($failureQueue)]);
    $console->add(new M\Command\FailedMessagesRetryCommand('failed', $failed, $bus, new EventDispatcher()));
    exit($console->run());
}

$verbs = [
    'add' => function ($queue, $count, $does) use ($transport) {
        while ($count--) {
            $transport($queue)->send(new M\Envelope(new Charge($does)));
        }
    },
    'work' => function ($queue, $count, $retries = 0, $delay = 0) use ($transport, $bus, $failureQueue) {
        $events = new EventDispatcher();
        $strategy = new M\Retry\MultiplierRetryStrategy($retries, $delay);
        array_map([$events, 'addSubscriber'], [
            new M\EventListener\AddErrorDetailsStampListener(),
            new M\EventListener\SendFailedMessageForRetryListener(
                locator(['async' => $transport($queue)]), locator(['async' => $strategy])),
            new M\EventListener\SendFailedMessageToFailureTransportListener(locator(['async' => $transport($failureQueue)])),
            new M\EventListener\StopWorkerOnMessageLimitListener($count),
        ]);
        (new M\Worker(['async' => $transport($queue)], $bus, $events))->run(['sleep' => 0]);
    },
];
foreach (json_decode($argv[2], true) as $step) {
    $verbs[array_shift($step)](...$step);
}
