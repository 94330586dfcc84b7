"""The sandbox that both backends share. Its first process is supervisor.sh, which we drive over its stdin."""
