"""Each of Lockstep's GPU ops alone, at published dimensions."""
