CREATE TABLE boxes (
    fruit TEXT,
    region TEXT,
    weight INTEGER,
    price INTEGER,
    volume INTEGER
);

INSERT INTO boxes VALUES
    ('lemon', 'east', 26, 85, 53),
    ('cherry', 'south', 46, 82, 34),
    ('banana', 'east', 21, 33, 108),
    ('orange', 'north', 52, 58, 114),
    ('apple', 'west', 42, 90, 63),
    ('banana', 'north', 36, 57, 90),
    ('orange', 'east', 41, 35, 38),
    ('apple', 'south', 25, 95, 41),
    ('apple', 'west', 27, 62, 116),
    ('lemon', 'west', 50, 89, 126),
    ('apple', 'south', 39, 46, 46),
    ('lemon', 'north', 28, 56, 49),
    ('apple', 'north', 48, 76, 40),
    ('cherry', 'north', 58, 31, 119),
    ('lemon', 'south', 56, 69, 99),
    ('banana', 'east', 38, 60, 117),
    ('lemon', 'south', 35, 50, 80),
    ('apple', 'north', 23, 38, 120),
    ('orange', 'north', 55, 86, 97),
    ('orange', 'south', 31, 32, 65);
