"""`gradnet launch`: starts workers, on this machine or on Ray, and restarts those that crash."""
