"""The state folder: its database, the archive, backups and free space."""
