"""What the systems share: one database, which is emptied and filled again for each scene."""

from tests.accuracy.model import Library
from tests.accuracy.scenes import QUEUE
from tests.accuracy.staging import TABLES, stage


class System:
    library = Library()
    keeps_completed = True
    tables = ""
    """Those that `rows` fills."""
    rows = ""
    """The SQL that writes the staged scene."""

    def __init__(self, lab):
        self.lab = lab
        self.install()
        self._connection = lab.connect()
        self._connection.execute(TABLES)

    def install(self):
        """Has the real library make its schema."""
        raise NotImplementedError

    def write(self, scene):
        """Returns the scene's workers."""
        workers = stage(self._connection, scene, self.keeps_completed)
        self._connection.execute(f"TRUNCATE {self.tables} CASCADE; {self.rows}; ANALYZE {self.tables}")
        return workers

    def queues(self, scene):
        """The names under which findings would list the scene's queue."""
        return {QUEUE}
