"""What Lockstep needs of the machine and the network: sockets, child processes, logs and the model hub."""
