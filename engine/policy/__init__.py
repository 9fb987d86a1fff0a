"""The interfaces and tuning inputs that floor policies and bidders share."""
