"""Every reference piece in every loop, through every event, held against a plain model of what is due."""
