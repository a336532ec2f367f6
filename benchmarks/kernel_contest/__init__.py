"""Lockstep's GPU kernels beside other engines', on the same problems."""
