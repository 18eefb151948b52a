CREATE TABLE hotels (
    name TEXT,
    street TEXT,
    price INTEGER,
    rating INTEGER,
    size INTEGER
);

INSERT INTO hotels VALUES
    ('Harbor', 'Dock Street', 180, 68, 47),
    ('Summit', 'Hill Street', 190, 87, 18),
    ('Garden', 'Park Street', 70, 63, 34),
    ('Palace', 'Market Street', 140, 73, 39),
    ('Lagoon', 'Beach Street', 220, 96, 32),
    ('Meadow', 'Mill Street', 215, 61, 25),
    ('Anchor', 'Bridge Street', 185, 71, 53),
    ('Lantern', 'Station Street', 205, 89, 42),
    ('Orchard', 'Farm Street', 225, 64, 40),
    ('Canyon', 'Quarry Street', 240, 74, 28),
    ('Beacon', 'Tower Street', 105, 93, 15),
    ('Island', 'Ferry Street', 135, 59, 37),
    ('Castle', 'Gate Street', 115, 76, 41),
    ('Fountain', 'Spring Street', 150, 70, 29);
