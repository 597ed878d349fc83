"""The plain torch that several operators' references share."""
