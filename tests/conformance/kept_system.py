"""A `system` that serves all the tests of a file, for scenes that are many and change only its jobs."""

import pytest

from tests.conformance.conftest import version_of
from tests.support.servers import fresh_lab


@pytest.fixture(scope="module")
def system(request, server_url, node, template, install):
    with fresh_lab(server_url, node, version_of(request.param), template=template(request.param)) as lab:
        lab.sql(f"ALTER DATABASE {lab.role} SET timezone = 'Asia/Tokyo'")
        yield install(request.param, lab)
