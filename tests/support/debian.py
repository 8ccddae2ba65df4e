"""Unpacks Debian packages into the cache, without installing them and without root."""

import os
import re
import subprocess
from contextlib import suppress

from queue_doctor.demo.programs import cache_path, cached


def unpack(package, dependencies=()):
    """Also unpacks those of its dependencies whose names begin with one of `dependencies`."""

    def choose(apt):
        return {
            package,
            *(word for word in apt("apt-cache", "depends", package).split() if word.startswith(dependencies)),
        }

    return _unpacked(package, choose)


def unpack_language(language, *packages):
    """Unpacks all that the packages need of one language, such as `php`, and whatever else this machine lacks."""

    def choose(apt):
        def needed(*options):
            plan = apt("apt-get", *options, "install", "--simulate", "--no-install-recommends", *packages)
            return set(re.findall(r"^Inst (\S+)", plan, re.MULTILINE))

        return needed() | {name for name in needed("-o", f"Dir::State::status={os.devnull}") if language in name}

    return _unpacked("+".join(packages), choose)


def _unpacked(name, choose):
    with cached(f"debian-{name}") as root:
        if root:
            (root / "lists/partial").mkdir(parents=True)
            private = ["-o", f"Dir::State::Lists={root}/lists", "-o", f"Dir::Cache={root}", "-o", "Debug::NoLocking=1"]

            def apt(program, *arguments):
                try:
                    return subprocess.check_output([program, *private, *arguments], cwd=root, text=True)
                except (OSError, subprocess.CalledProcessError) as error:
                    raise RuntimeError(f"This test needs {name}, and apt could not download it.") from error

            # An update that fails for one source still serves the others.
            with suppress(RuntimeError):
                apt("apt-get", "update")
            apt("apt-get", "download", *choose(apt))
            for archive in root.glob("*.deb"):
                subprocess.run(["dpkg", "-x", archive, root], check=True)
    return cache_path(f"debian-{name}")
