"""Reading users' tables: layouts, columns, units and times."""
