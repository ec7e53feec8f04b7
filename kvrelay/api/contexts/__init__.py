"""Named contexts as the APIs serve them: creating, changing, reading and deleting."""
