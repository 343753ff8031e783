"""Paired branches that go far: what does a change do, and does it last?"""
