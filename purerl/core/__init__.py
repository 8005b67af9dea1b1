"""Specs, trees and the formulas that every algorithm shares, as pure tensor functions."""
