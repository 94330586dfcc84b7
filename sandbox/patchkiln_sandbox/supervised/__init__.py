"""What the backends share: a sandbox that is driven through supervisor.sh, whatever encloses it."""
