"""The devices whose memory is sampled: one file per vendor, behind `base.Driver`."""
