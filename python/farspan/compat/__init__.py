"""The interfaces of other engines, so that scripts written for them run on Farspan."""
