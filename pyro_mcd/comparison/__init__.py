"""`compare`, its result and the folder that the command line writes."""
