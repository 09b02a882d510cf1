"""Cuts a failing call down."""
