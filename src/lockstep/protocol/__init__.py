"""What Lockstep's processes say to each other: settings, requests, step plans and errors. Data only."""
