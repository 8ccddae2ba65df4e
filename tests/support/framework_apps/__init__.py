"""Small applications on the real frameworks. Each takes steps, and a step is a list that begins with a verb."""

import json
import os
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

from tests.support.debian import unpack_language

_HERE = Path(__file__).parent
_PHP_PACKAGES = (
    *("php-cli", "php-pgsql", "php-illuminate-queue", "php-illuminate-events"),
    *("php-symfony-doctrine-messenger", "php-doctrine-dbal", "php-symfony-event-dispatcher"),
)


def _found(root, *patterns):
    return os.pathsep.join(str(path) for pattern in patterns for path in sorted(root.glob(pattern)))


@cache
def _php():
    root = unpack_language("php", *_PHP_PACKAGES)
    settings = [f"include_path={root}/usr/share/php", f"extension_dir={_found(root, 'usr/lib/php/2*')}"]
    settings += [f"extension={name}" for name in ("pdo", "pdo_pgsql", "mbstring", "ctype", "posix", "intl")]
    settings += ["error_reporting=E_ALL&~E_DEPRECATED", "date.timezone=UTC"]
    program = [_found(root, "usr/bin/php[0-9]*"), "-n", *(f"-d{each}" for each in settings)]
    return program, {"LD_LIBRARY_PATH": _found(root, "usr/lib/*-linux-*", "lib/*-linux-*")}


@cache
def _ruby():
    root = unpack_language("ruby", "ruby-delayed-job-active-record", "ruby-pg")
    gems = (
        "usr/share/rubygems-integration/all/gems/*/lib",
        "usr/share/rubygems-integration/all/gems/*/lib/concurrent-ruby",
    )
    own = ("usr/lib/ruby/vendor_ruby", "usr/lib/ruby/[0-9]*", "usr/lib/*/ruby/[0-9]*", "usr/lib/*/ruby/vendor_ruby/*")
    libraries = {"LD_LIBRARY_PATH": _found(root, "usr/lib/*-linux-*", "lib/*-linux-*")}
    paths = {"RUBYLIB": _found(root, *gems, *own), "GEM_PATH": _found(root, "usr/share/rubygems-integration/*")}
    return [_found(root, "usr/bin/ruby[0-9]*"), "-W0"], libraries | paths


class App:
    def __init__(self, lab, file, **variables):
        runtimes = {".php": _php, ".rb": _ruby, ".py": lambda: ([sys.executable], {})}
        program, libraries = runtimes[Path(file).suffix]()
        self.command = [*program, str(_HERE / file)]
        address = {f"PG{key.upper()}": str(value) for key, value in conninfo_to_dict(lab.admin_url).items()}
        address |= {"PGDATABASE": address["PGDBNAME"], "DATABASE_URI": lab.admin_uri}
        self.environment = os.environ | libraries | address | variables

    def play(self, *steps):
        """A step may kill the process, so it must be the last."""
        done = self._run([*self.command, "play", json.dumps(steps)])
        assert done.returncode in (0, -9), (done.stdout + done.stderr)[:3000]

    def shell(self, line, directory=None):
        """Runs a line as pasted, with this application in the place of `php artisan` or `php bin/console`."""
        scripts = shlex.quote(str(Path(sys.executable).parent))
        stand_in = f'php() {{ shift; {shlex.join(self.command)} "$@"; }}; PATH={scripts}:$PATH'
        done = self._run(["sh", "-c", f"{stand_in}\n{line}"], directory)
        assert done.returncode == 0, (done.stdout + done.stderr)[:3000]

    def _run(self, command, directory=None):
        return subprocess.run(
            command, env=self.environment, cwd=directory, capture_output=True, text=True, timeout=120, check=False
        )
