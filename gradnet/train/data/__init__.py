"""The user's data: files to tables, and the peers' tables to one schema."""

from gradnet.train.data.labels import Task
from gradnet.train.data.reading import read_table
from gradnet.train.data.schema import Schema
from gradnet.train.data.splitting import split
from gradnet.train.data.summary import Summary
from gradnet.train.data.table import Table

__all__ = ["Schema", "Summary", "Table", "Task", "read_table", "split"]
