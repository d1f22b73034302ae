"""The torch side: one subprocess for each job, which knows a folder and no hub."""
