"""The user's data: files to tables, and the peers' tables to one schema."""

from gradnet.data.labels import Task
from gradnet.data.reading import read_table
from gradnet.data.schema import Schema
from gradnet.data.splitting import split
from gradnet.data.summary import Summary
from gradnet.data.table import Table

__all__ = ["Schema", "Summary", "Table", "Task", "read_table", "split"]
